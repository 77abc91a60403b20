"""Gives the tasks of `srun` PMI, the interface by which an MPI program's ranks find each other.

Each node of a step runs one server, which has a socket pair to each of its tasks and so listens nowhere. The
nodes exchange what their ranks have published through the step's folder, which only the job's account can
open.
"""
