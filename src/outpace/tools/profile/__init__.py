"""`outpace profile`: where the time goes in a user's own training script.

The probe, `outpace_worker.profiler`, times env calls exactly and samples everything else. Here
`command.py` takes its recording through these steps:

    running.py       runs the script, while recording.py reads the probe's files
    classify.py      gives each sampled stack a phase
    attribution.py   divides each thread's exact times among its samples
    roles.py         finds the trainer and its workers
    stats.py         reduces the run to plain numbers
    rules.py         turns the numbers into findings, with the advice in causes.py
    explain.py       builds the report
"""
