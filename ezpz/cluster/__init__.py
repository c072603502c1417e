"""Anywhere, with only the standard library: schedulers, hosts, GPUs and sites."""
