"""Gives quantised files fast kernels, however they are spelled.

The importer leaves operators between the conversions of `mlcc.ir.quantisation`. `motion` brings those to the products,
`products` multiplies codes where both operands have them, and `weights` keeps the other weights packed. Later,
`requantising` shortens the epilogues.
"""
