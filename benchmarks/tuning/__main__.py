from benchmarks.tuning.poor_start import main

main()
