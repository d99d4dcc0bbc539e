"""Finds the native libraries, registers their XLA targets, and picks each op's lowering."""
