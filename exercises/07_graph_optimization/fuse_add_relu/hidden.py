CASES = [{"graph": seed} for seed in (14, 54)]
