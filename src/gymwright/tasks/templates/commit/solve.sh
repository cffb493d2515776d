#!/bin/bash
set -e
cd /app
xargs -0 -r rm -rf -- < /solution/removed
if [ -d /solution/files ]; then cp -R --remove-destination /solution/files/. .; fi
