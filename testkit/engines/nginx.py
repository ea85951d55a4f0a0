"""A team's own router: Debian's nginx, on loopback."""

import shutil
import subprocess
from contextlib import contextmanager

from testkit.processes import free_port, kill_tree, status_of, wait_for


@contextmanager
def nginx(folder, urls, most_each=0):
    """With `most_each`, it sheds what would be past so many requests on every server."""
    with nginx_process(folder, urls, most_each) as (url, _):
        yield url


@contextmanager
def nginx_process(folder, urls, most_each=0):
    """Yields its URL and its process id."""
    program = shutil.which("nginx", path="/usr/sbin:/usr/bin")
    assert program, "install Debian's nginx-light"
    port = free_port()
    servers = "".join(
        f"server {url.removeprefix('http://')} max_conns={most_each} max_fails=0;" for url in urls
    )
    paths = "".join(
        f"{each}_temp_path {folder};" for each in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (config := folder / f"nginx-{port}.conf").write_text(f"""
        daemon off; master_process off; pid {folder}/nginx-{port}.pid;
        events {{ worker_connections 8192; }}
        http {{
            access_log off; {paths}
            upstream engines {{ least_conn; {servers} keepalive 1024; keepalive_timeout 2s; }}
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_pass http://engines; proxy_http_version 1.1; proxy_set_header Connection "";
                    proxy_buffering off; proxy_read_timeout 900s;
                }}
            }}
        }}
    """)
    process = subprocess.Popen([program, "-e", folder / "nginx.log", "-c", config])
    try:
        wait_for(lambda: status_of(f"http://127.0.0.1:{port}/health"), "nginx to listen")
        yield f"http://127.0.0.1:{port}", process.pid
    finally:
        kill_tree(process)
