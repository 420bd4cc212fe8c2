"""Tests of one package each. The folders mirror `elastic/`."""
