"""Export a detector, with the arguments of MMDeploy's tools/deploy.py."""

from mmfruit.cli.scripts import deploy_main

if __name__ == "__main__":
    raise SystemExit(deploy_main())
