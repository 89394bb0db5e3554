"""The probe that `outpace profile` loads into every Python process of a user's script.

The probe only records. `outpace.tools.profile` analyses the recording in another process.

    probe.py         starts everything below, from hook/sitecustomize.py
    class_hook.py    wraps an env's methods when its class is defined
    import_hook.py   wraps a library's functions when its module is imported
    timers.py        times the wrapped calls, and adds them to counters.py
    sampler.py       samples the stacks from a background thread

The probe loads before the script, so it imports only a few standard modules. A script must still
be able to set OMP_NUM_THREADS before NumPy starts.
"""
