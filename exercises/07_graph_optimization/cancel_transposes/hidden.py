CASES = [{"graph": seed} for seed in (7, 16)]
