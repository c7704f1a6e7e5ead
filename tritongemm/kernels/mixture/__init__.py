"""The launches of `moe` that are not products.

A **choice** is one of a token's k experts. The products take the choices sorted by expert, and a
choice's **place** is its row in that order. One whose expert is out of range is **absent**.
"""
