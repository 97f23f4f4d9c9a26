"""Judges a device: is the step exact there, does it keep its budget, and how fast is it?"""
