"""Relax passes that replace an operator by a faster formulation."""
