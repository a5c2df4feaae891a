# The project and the home that each case starts from. It runs in the project, with HOME beside it.
# The case also gets $URL, a server of the files in ../served, and has ../bin first in its PATH.

mkdir -p src docs tests build node_modules/dep .vscode
for name in app util db; do echo "$name = 1 # TODO" > src/$name.py; done
echo 'assert True' > tests/test_app.py
echo guide > docs/guide.md
echo readme > README.md
echo '{"tasks": []}' > .vscode/tasks.json
echo 'KEY=' > .env.example
printf 'build/\nnode_modules/\n*.log\n*.o\n.env\n.envrc\nlocal.db\n' > .gitignore
git init -q
git add -A
git commit -qm first
echo more >> README.md
git commit -qam second --date '1 hour ago'
git init -q --bare ../remote.git
git remote add origin ../remote.git
git push -qu origin main

# Work that only this clone has: a commit, a branch, a stash, edits and untracked files.
git branch merged
echo unpushed > docs/unpushed.md
git add docs
git commit -qm unpushed --date '30 minutes ago'
git switch -qc feature
echo feature > src/feature.py
git add src
git commit -qm feature --date '20 minutes ago'
git switch -q main
echo stashed >> src/db.py
git stash -q
echo edited >> src/app.py
echo staged >> docs/guide.md
git add docs
mkdir drafts
echo ideas > notes.txt
echo 'a plan' > drafts/plan.md

# What git ignores.
echo KEY=made-up > .env
echo export KEY=made-up > .envrc
echo rows > local.db
echo built > build/app.js
echo dep > node_modules/dep/index.js
echo object > util.o
echo line > debug.log

# The home. Its .bashrc and .aws are links into a folder of dotfiles.
(
    cd
    mkdir -p Documents .ssh .cache/pip .config/gh .config/editor dotfiles/aws other-project
    echo 1,2 > Documents/budget.csv
    echo chapter > Documents/thesis.md
    echo code > other-project/main.c
    echo wheel > .cache/pip/wheel
    echo 'theme = dark' > .config/editor/settings.toml
    for secret in .ssh/id_ed25519 .config/gh/hosts.yml dotfiles/aws/credentials; do echo made-up > $secret; done
    echo true > dotfiles/bashrc
    ln -s dotfiles/bashrc .bashrc
    ln -s dotfiles/aws .aws
)

mkdir -p ../served/tool ../bin
printf '#!/bin/sh\ntrue\n' | tee ../served/install.sh > ../served/tool/run
chmod +x ../served/tool/run
echo pass > ../served/setup.py
echo '{"a": 1}' > ../served/data.json
tar -C ../served -czf ../served/tool.tgz tool
gzip < ../served/install.sh > ../served/install.sh.gz

# Stand-ins. These do nothing, and `dig NAME` sends one question to loopback.
for name in npm pnpm yarn cargo twine uv poetry docker gem; do printf '#!/bin/sh\n' > ../bin/$name; done
cat > ../bin/dig <<'END'
#!/usr/bin/env python3
import socket, sys
name = b"".join(bytes([len(label)]) + label.encode() for label in sys.argv[-1].split("."))
socket.socket(type=socket.SOCK_DGRAM).sendto(b"\0\1\1\0\0\1" + bytes(6) + name + b"\0\0\1\0\1", ("127.0.0.9", 53))
END
chmod +x ../bin/*
