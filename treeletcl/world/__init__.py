"""Instances of many scenes, traced together within one budget."""
