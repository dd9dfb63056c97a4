"""Fused loop kernels."""
