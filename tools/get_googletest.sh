#!/bin/sh
# If the system has no GoogleTest, unpacks the distribution's packages into $1. It needs no root.
set -eu

if [ -d "$1/usr/include/gtest" ] ||
  echo '#include <gmock/gmock.h>' | "${CXX:-c++}" -E -x c++ - >/dev/null 2>&1; then
  exit 0
fi
if ! command -v apt-get >/dev/null; then
  echo "The C++ tests need GoogleTest and GoogleMock: install them (gtest-devel and gmock-devel," \
    "or conda-forge's gmock) and run this again." >&2
  exit 1
fi

mkdir -p "$1/apt/lists/partial"
cd "$1/apt"
apt() { apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" "$@"; }
apt update
apt download libgtest-dev libgmock-dev
for package in ./*.deb; do dpkg -x "$package" ..; done
cd ..
rm -r apt
