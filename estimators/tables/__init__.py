"""Stores embedding tables on devices, and gathers and writes back the rows that a batch names.

`base.Tables` is the interface. `cpu` implements it for a CPU, `stacked` for one GPU or TPU, and
`sharded` for several devices. `devices.choose` picks one.
"""
