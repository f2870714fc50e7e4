"""Edits, and what a file will hold once they are made. Nothing here reads a tensor."""

from surgery.plan.planner import Plan, plan

__all__ = ["Plan", "plan"]
