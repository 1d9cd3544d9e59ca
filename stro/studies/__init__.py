"""Many runs: plan, launch, statistics and report."""
