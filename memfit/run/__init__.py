"""`memfit run`: somebody else's command, unedited, inside a budget.

launcher.py  starts the command, with `startup/` on its PYTHONPATH, and reports on it
startup/     is loaded by every Python of the command, and waits for it to import torch
process.py   then gives all the modules of that process one budget
summary.py   reads the events that the processes have appended to a file
"""
