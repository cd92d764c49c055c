"""Objects on other machines, through fsspec.

    store (opens, names) -> fetcher (what to ask for) -> lanes -> retries -> a source: web, s3 or generic
                 \\-> blocks (the cache on the host, which workers read)

Only `settings` is for the mount's own process, and needs no fsspec.
"""
