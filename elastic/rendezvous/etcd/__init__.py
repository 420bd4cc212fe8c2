"""Rendezvous through a stock etcd."""
