"""The measurements of the two papers. Each function names one; its `.read()` gives the table.

Imports that load torch are lazy, so that reading results needs none.
"""
