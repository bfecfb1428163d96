"""Runs that are built on the agent."""
