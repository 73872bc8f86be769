# For a tag such as v0.1.0: runs every test, and then publishes the archives and the image.
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: Compare the tag with Cargo.toml
        run: |
          if ! grep --quiet --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml; then
            echo "::error::the tag $GITHUB_REF_NAME does not name the version in Cargo.toml"
            exit 1
          fi

  test:
    needs: version
    uses: ./.github/workflows/test.yml

  image:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v5
      - run: docker build --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" --tag opgate .
      - name: Try the image
        run: |
          docker run --rm opgate nats-server --version
          docker run --rm --volume "$PWD/examples:/examples:ro" opgate opgate test -c /examples/post-inserts.yaml
      - name: Push the image
        if: vars.IMAGE_REGISTRY != ''
        env:
          REGISTRY: ${{ vars.IMAGE_REGISTRY }}
          TOKEN: ${{ secrets.IMAGE_REGISTRY_TOKEN || github.token }}
        run: |
          docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          image="$REGISTRY/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
          docker tag opgate "$image"
          docker push "$image"

  publish:
    needs: image
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: archive-*
          merge-multiple: true
          path: dist
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes dist/*
