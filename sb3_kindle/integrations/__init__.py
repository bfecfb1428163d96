"""Bridges to optional packages. Each module is imported only on use."""
