"""Drives the dispatcher and autograd as eager does, for both capture and replay."""
