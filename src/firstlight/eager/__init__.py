"""Drives the dispatcher and autograd by hand, as eager would. Capture and replay both need this."""
