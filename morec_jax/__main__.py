from morec_jax.cli.main import main

main()
