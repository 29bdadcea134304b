"""Chooses the cards, cores and RAM for a run. The whole package is pure."""

from launcher.placement.reservation import Demand, Placement, Reservation

__all__ = ["Demand", "Placement", "Reservation"]
