"""The compiled workers that move file data. A read passes through these modules, in order:

1. `workers.py` has the loop, and `pacing.py` says which workers run it.
2. `rings.py` takes the request from a ring.
3. `reads.py` reads what is at hand, in the host's page cache or in a fetching store.
4. `deferred.py` makes a job of each run that is not, and checks what the job brings.
5. `jobs.py` has the job run by io_uring, by a thread or by a store's dispatcher.
6. `replies.py` completes the slot.

A write goes to `writes.py` in step 3. Either may copy small rows through a mapping, by `mapped/`.
"""
