name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.12
            3.15
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      # The runner's chromium is an unpacked snapshot with no AppArmor profile, so Ubuntu denies it the user namespaces
      # that its sandbox needs. See docs/security/apparmor-userns-restrictions.md in Chromium's source.
      - run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
        env:
          UV_NO_CACHE: "1" # The disk has no room for three copies of torch.
