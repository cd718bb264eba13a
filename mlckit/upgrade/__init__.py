"""Brings code written for older TVM releases up to date. It does not need TVM itself."""
