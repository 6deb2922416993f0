"""Turns blocks of Arrow records into the fixed-shape arrays that a step takes, on the host.

It defines what a column is (`column`), runs the columns' learners (`learning`), has them encode
(`encoder`), and pads and de-duplicates the result (`packer`). It knows no kind of column.
The other modules are what columns encode with: hashes, dates, statistics and learned spellings.
"""
