# `make install` starts nothing and needs no running systemd. See docs/images.md.
#
# To build from outside the image, give its root as DESTDIR, and run the recipe's other commands
# in a chroot. PYTHON is /usr/bin/python3 by default, and the image needs the same minor version
# at the same path.

PREFIX ?= /usr/local
# systemd looks in /usr/lib and /usr/local/lib. Name one of them if PREFIX is elsewhere.
SYSTEMD_LIBDIR ?= $(PREFIX)/lib
# Optional dependencies to include, as in EXTRAS=otel, which exporting spans needs.
EXTRAS ?=

# Every user must be able to run the interpreter, and the first on PATH may be in someone's home.
INSTALL_PYTHON := $(if $(filter file,$(origin PYTHON)),/usr/bin/python3,$(PYTHON))
STAGE := $(if $(DESTDIR),$(shell realpath -ms "$(DESTDIR)"))
STAGED_VENV := $(STAGE)$(PREFIX)/lib/paddock
STAGED_LIBDIR := $(STAGE)$(SYSTEMD_LIBDIR)
STAGED_SETTINGS := $(STAGE)/etc/paddock/paddock.env

# The first 64 of the default --server-uids.
SERVER_UIDS := $(shell seq 60706 60769)
SERVER_HOMES := /var/lib/paddock-homes
ADD_USER := useradd --system --no-create-home --no-log-init --shell /usr/sbin/nologin

.PHONY: install install-programs install-units install-accounts

install: install-programs install-units

# A virtual environment records where it was made, so DESTDIR is taken out of what it wrote.
install-programs:
	umask 022 && "$(INSTALL_PYTHON)" -m venv --clear "$(STAGED_VENV)"
	umask 022 && "$(STAGED_VENV)/bin/python" -m pip install -q --no-compile -c constraints.txt \
		".$(if $(EXTRAS),[$(EXTRAS)])"
	"$(STAGED_VENV)/bin/python" -m pip uninstall -qy pip setuptools
	umask 022 && "$(STAGED_VENV)/bin/python" -m compileall -qf -j0 \
		-s "$(STAGED_VENV)" -p "$(PREFIX)/lib/paddock" "$(STAGED_VENV)/lib"
	find "$(STAGED_VENV)/bin" -type f ! -name 'paddock*' -delete
	sed -i "s|$(STAGED_VENV)|$(PREFIX)/lib/paddock|" \
		"$(STAGED_VENV)"/bin/paddock* "$(STAGED_VENV)/pyvenv.cfg"
	umask 022 && mkdir -p "$(STAGE)$(PREFIX)/bin"
	for program in paddock paddock-connect paddock-mcp; do \
		ln -sf "../lib/paddock/bin/$$program" "$(STAGE)$(PREFIX)/bin/" || exit; \
	done

install-units:
	install -Dm644 -t "$(STAGED_LIBDIR)/systemd/system" systemd/*.socket
	install -m644 systemd/paddock.service.in "$(STAGED_LIBDIR)/systemd/system/paddock.service"
	sed -i "s|@PREFIX@|$(PREFIX)|" "$(STAGED_LIBDIR)/systemd/system/paddock.service"
	install -Dm644 systemd/sysusers.conf "$(STAGED_LIBDIR)/sysusers.d/paddock.conf"
	printf 'u paddock-%s %s "Paddock MCP server" $(SERVER_HOMES)/%s/home\n' \
		$(foreach uid,$(SERVER_UIDS),$(uid) $(uid) $(uid)) \
		>> "$(STAGED_LIBDIR)/sysusers.d/paddock.conf"
	install -Dm644 systemd/tmpfiles.conf "$(STAGED_LIBDIR)/tmpfiles.d/paddock.conf"
	test -e "$(STAGED_SETTINGS)" || install -Dm644 systemd/paddock.env "$(STAGED_SETTINGS)"

# For an image without systemd, from inside it. The daemon is root there, and needs no account.
install-accounts:
	groupadd --system --force paddock-harness
	groupadd --system --force paddock-operator
	getent passwd paddock-server >/dev/null || $(ADD_USER) --user-group \
		--home-dir /var/lib/paddock-server paddock-server
	install -d -m 700 -o paddock-server -g paddock-server /var/lib/paddock-server
	@for uid in $(SERVER_UIDS); do \
		getent passwd $$uid >/dev/null || getent group $$uid >/dev/null || { \
			groupadd --gid $$uid paddock-$$uid && $(ADD_USER) --key SYS_UID_MAX=$$uid \
				--uid $$uid --gid $$uid --home-dir $(SERVER_HOMES)/$$uid/home paddock-$$uid; \
		} || exit; \
	done
