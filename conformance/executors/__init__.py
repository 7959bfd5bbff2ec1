"""Loading a backend and calling it: in a worker process, where a fault costs no other backend, or in this one."""
