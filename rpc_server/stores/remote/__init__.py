"""Objects on other machines, through fsspec.

store (opens, names) -> fetcher (what to ask for) -> loops -> retries -> a source: web, s3 or generic
             \\-> blocks (the cache on the host, which workers read)
"""
