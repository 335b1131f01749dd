"""Factorisations, solves and eigenproblems.

A *routine* is an unblocked method for one matrix, written once in the terms of `matrix.py`.
`routine.py` runs it on a batch: as one kernel if the matrices fit on chip, and otherwise as
ordinary operations. Around the routines, plain functions of [batch, rows, columns] arrays cut large
matrices into panels, and leave most of the work to the library's products.
"""
