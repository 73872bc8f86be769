#!/bin/sh
# The C compiler and the archiver of `cargo xtask cross`. Nothing is linked there, so it only creates the output file.
for argument; do
    case $previous:$argument in
        -o:* | cq*:*) printf '!<arch>\n' > "$argument" ;;
        *:-out:*) printf '!<arch>\n' > "${argument#-out:}" ;;
    esac
    previous=$argument
done
