"""Run options, the memory budget, and running a job on threads or on Dask."""
