# For whoever hosts this repository on GitHub. It has never been run.
# Some tests use POSIX signals or /proc, so expect to mark those at first.
name: tests
on: [push, pull_request]
permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install in a venv, as the README does
        run: |
          python -m venv .venv
          echo "$GITHUB_WORKSPACE/.venv/${{ runner.os == 'Windows' && 'Scripts' || 'bin' }}" >> "$GITHUB_PATH"
      - run: python -m pip install --editable ".[test]"
      - run: outpace train CartPole-v1 --until-return 475
      - run: python -m pytest -m integration tests/project/test_windows.py
      - run: python -m pytest -n 2
