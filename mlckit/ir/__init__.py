"""Reads TVM programs and traces, and hands out plain records."""
