"""Exact optimal transport, by semi-smooth Newton on a few arcs at a time."""

from stro.optim.optimal_transport.dense import transport
from stro.optim.optimal_transport.images import transport_images

__all__ = ["transport", "transport_images"]
