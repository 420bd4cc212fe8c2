"""The protocol of `protos/elastic/v1/agent.proto`: its messages, their encoding, and a channel."""
