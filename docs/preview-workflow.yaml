# Copy to .github/workflows/preview.yaml. It previews a stack on each pull request, under the policies.
name: preview
on: pull_request
permissions:
  contents: read
jobs:
  preview:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        stack: [local]
    env:
      PULUMI_BACKEND_URL: ${{ vars.PULUMI_BACKEND_URL }}
      PULUMI_CONFIG_PASSPHRASE: ${{ secrets.PULUMI_CONFIG_PASSPHRASE }}
      TRAINSTACK_SOURCE: ${{ vars.TRAINSTACK_SOURCE }}  # Such as git+https://example.com/trainstack@COMMIT
      STACK: ${{ matrix.stack }}
    steps:
      - uses: actions/checkout@v4
        with: {path: proposed}
      # The pack and its limits come from the base branch, so that a pull request cannot raise its own quota.
      - uses: actions/checkout@v4
        with: {path: base, ref: "${{ github.base_ref }}"}
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install "trainstack[pulumi-cli,kubeflow,s3] @ $TRAINSTACK_SOURCE" && trainstack install-pulumi
      - working-directory: proposed
        run: pulumi preview --diff --stack "$STACK" --policy-pack ../base/policy --policy-pack-config ../base/policy/limits.json
