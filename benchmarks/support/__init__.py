"""What the benchmarks share: jobs on loopback, servers, clean-up and Markdown output."""
