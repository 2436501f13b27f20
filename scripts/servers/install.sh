# shellcheck shell=bash disable=SC2034,SC2154 # Variables are shared with scripts/brokers.
# Fetching programs into $programs, which all instances share.

# need COMMAND WHAT_TO_INSTALL
need() { command -v "$1" >/dev/null || die "$1 is missing: install $2"; }

need_java() {
  local package="Java 17 or later (Debian: default-jre-headless)"
  need java "$package"
  [[ $(java -version 2>&1) =~ version\ \"([0-9]+) && ${BASH_REMATCH[1]} -ge 17 ]] ||
    die "java is too old: install $package"
}

find_conda() { command -v micromamba || command -v mamba || command -v conda; }

installed() { [[ -e $1/.installed ]]; }

# install_once TOOL DIRECTORY COMMAND...
install_once() (
  local target=$2
  # Neither tool's download cache is safe for two runs at once.
  lock "$1"
  shift 2
  installed "$target" && exit
  echo "$name: installing ${target##*/}" >&2
  mkdir -p "$programs"
  rm -rf "$target"
  if ! "$@" </dev/null &>"$target.log"; then
    tail -n 20 "$target.log" >&2
    die "could not install ${target##*/}. See $target.log"
  fi
  touch "$target/.installed"
)

# conda_install DIRECTORY PACKAGE=VERSION
conda_install() {
  local conda
  installed "$1" && return
  conda=$(find_conda) || die "$name needs $2 from conda-forge: install micromamba, mamba or conda"
  install_once conda "$1" "$conda" create --yes --prefix "$1" \
    --override-channels --channel conda-forge "$2"
}

# maven_install DIRECTORY VERSION: fetches the jars named in NAME.pom.xml.
maven_install() {
  need_java
  installed "$1" && return
  need mvn "Maven (Debian: maven)"
  install_once maven "$1" mvn --batch-mode --file "$servers/$name.pom.xml" \
    org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies \
    -Dserver.version="$2" -DincludeScope=runtime -DoutputDirectory="$1"
}

# Small and quiet when idle, since several servers share a few cores.
java_options=(-Xms64m -Xmx1g -XX:+UseSerialGC -XX:-UsePerfData
  -XX:+ExitOnOutOfMemoryError -Djava.net.preferIPv4Stack=true)
