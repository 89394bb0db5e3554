"""The live page and videos. They read a run, and write only to its `.live` and `videos` folders."""
