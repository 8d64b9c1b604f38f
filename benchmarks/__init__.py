"""Speed, memory and convergence, each beside a peer in one run. See docs/performance.md."""
