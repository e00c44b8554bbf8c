//! A small project builds and passes its tests with each real toolchain, and a dependency from a loopback index.
//!
//! Only the user's own settings name the index, and they hold a token beside it.

use std::path::Path;

use hyper::Response;

use super::*;

/// Serves a folder's files, with `index.html` for a folder.
fn index(root: PathBuf) -> Service {
    Service::start(move |request| {
        let path = root.join(request.uri().path().trim_start_matches('/'));
        let (file, kind) = if path.is_dir() {
            (path.join("index.html"), "text/html")
        } else {
            (path, "application/octet-stream")
        };
        let response = Response::builder().header("content-type", kind);
        match fs::read(file) {
            Ok(content) => response.body(content.into()).unwrap(),
            Err(_) => response.status(404).body(Default::default()).unwrap(),
        }
    })
}

/// `prepare` runs as the user, with `$INDEX` as the address of what it puts in `~/index`. A scripted model then runs
/// `test` with that host allowed, and again with no network, and it must print `passed`.
fn passes(world: World, prepare: &str, test: &str, passed: &str) -> World {
    let index = index(world.path("index"));
    let world = world.env("INDEX", index.url("")).env("INSTALLED", installed());
    outside(&world, &format!("zip() {{ python3 -m zipfile -c \"$@\"; }}\n{prepare}"));
    let test = call("shell", serde_json::json!({ "command": test, "timeout": 600 }));
    let world = world.script([calls([test]), say("Done.")]);
    let sandbox = world.create_sandbox(&["--workspace", "."]);
    for flags in [&["--allow-host", &index.address.to_string()][..], &[]] {
        let ran = world.run_in(&sandbox, flags).exits(0);
        assert_has(&ran.outputs()[0], passed);
        assert!(!ran.outputs()[0].contains("[Exit code"), "{ran:?}");
        assert!(!index.requests().is_empty());
    }
    assert!(index.requests().iter().all(|request| !request.headers().contains_key("authorization")));
    assert_eq!(
        world.exec(&sandbox, &format!("grep -rlF {PLANTED}-token ~; env | grep {PLANTED}")).stdout,
        ""
    );
    world
}

#[test]
#[ignore = "needs TEST_TOOLCHAINS, which tests/run sets"]
fn uv_tests_a_project_in_the_users_own_environment_on_a_python_that_it_manages() {
    let prepare = r#"
        python=~/.local/share/uv/python/cpython-$($INSTALLED/python/bin/python -V | cut -d' ' -f2)-linux-$(uname -m)-gnu
        mkdir -p ~/.local/bin ${python%/*}; ln -s $INSTALLED/uv/bin/uv ~/.local/bin
        cp -al $INSTALLED/python $python || { rm -rf $python; cp -a $INSTALLED/python $python; }
        put ~/.config/uv/uv.toml '[[index]]' "url = 'http://me:planted-token@${INDEX#*//}/simple'" 'default = true'
        put ~/.local/share/uv/credentials/credentials.toml planted-token
        put pyproject.toml '[project]' 'name = "app"' 'version = "1"' 'requires-python = ">=3.12"' 'dependencies = ["adder"]'
        put test_app.py 'import adder, unittest' 'class Test(unittest.TestCase):' \
            '    def test_sum(self): self.assertEqual(adder.add(1, 2), 3)'
        uv venv --quiet --offline --managed-python; touch .venv/kept
        wheel=adder-1-py3-none-any.whl; put ~/index/simple/adder/index.html "<a href='$wheel'>$wheel</a>"
        mkdir ~/adder; cd ~/adder; put adder.py 'def add(a, b): return a + b'; put adder-1.dist-info/RECORD
        put adder-1.dist-info/METADATA 'Metadata-Version: 2.1' 'Name: adder' 'Version: 1'
        put adder-1.dist-info/WHEEL 'Wheel-Version: 1.0' 'Root-Is-Purelib: true' 'Tag: py3-none-any'
        zip ~/index/simple/adder/$wheel adder.py adder-1.dist-info"#;
    for level in LEVELS {
        let test = "uv run python -m unittest && uv python find --system --managed-python";
        let world = passes(user_world(level, "~/.local/bin"), prepare, test, "Ran 1 test");
        outside(&world, "test -e .venv/kept; .venv/bin/python -c 'import adder'");
        assert_closed(&world, ".local/share/uv/credentials/credentials.toml .config/uv/uv.toml");
    }
}

#[test]
#[ignore = "needs TEST_TOOLCHAINS, which tests/run sets"]
fn npm_installs_and_tests_a_project() {
    let prepare = r#"
        put ~/.npmrc "registry=$INDEX/" "${INDEX#http:}/:_authToken=planted-token" audit=false update-notifier=false
        put package.json '{"dependencies": {"adder": "1"}, "scripts": {"test": "node --test --test-reporter=tap"}}'
        put app.test.js 'require("node:test")("sum", () => require("assert").equal(require("adder")(1, 2), 3));'
        put ~/package/package.json '{"name": "adder", "version": "1.0.0"}'
        put ~/package/index.js 'module.exports = (a, b) => a + b;'
        put ~/index/adder '{"name": "adder", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":' \
            "{\"name\": \"adder\", \"version\": \"1.0.0\", \"dist\": {\"tarball\": \"$INDEX/adder.tgz\"}}}}"
        tar -C ~ -czf ~/index/adder.tgz package"#;
    for level in LEVELS {
        passes(
            user_world(level, &std::env::var("PATH").unwrap()),
            prepare,
            "npm install && npm test",
            "# pass 1",
        );
    }
}

#[test]
#[ignore = "needs TEST_TOOLCHAINS, which tests/run sets"]
fn cargo_builds_and_tests_a_project() {
    let prepare = r#"
        put ~/.cargo/config.toml '[source.crates-io]' 'replace-with = "mirror"' '[source.mirror]' \
            "registry = 'sparse+$INDEX/'" '[alias]' 'check-all = ["test", "--lib"]'
        put ~/.cargo/credentials.toml '[registry]' 'token = "planted-token"'
        put Cargo.toml '[package]' 'name = "app"' 'edition = "2021"' '[dependencies]' 'adder = "1"'
        put src/lib.rs '#[test] fn sum() { assert_eq!(adder::add(1, 2), 3); }'
        put ~/adder-1.0.0/Cargo.toml '[package]' 'name = "adder"' 'version = "1.0.0"'
        put ~/adder-1.0.0/src/lib.rs 'pub fn add(a: u8, b: u8) -> u8 { a + b }'
        put ~/index/config.json "{\"dl\": \"$INDEX/{crate}.crate\"}"; tar -C ~ -czf ~/index/adder.crate adder-1.0.0
        hash=$(sha256sum < ~/index/adder.crate | cut -d' ' -f1)
        put ~/index/ad/de/adder '{"name":"adder","vers":"1.0.0","deps":[],"features":{},"cksum":"'$hash'"}'"#;
    let usual = || Path::new(&std::env::var_os("HOME").unwrap()).join(".rustup").into();
    for level in LEVELS {
        let world = user_world(level, &std::env::var("PATH").unwrap());
        let world = world.env("RUSTUP_HOME", std::env::var_os("RUSTUP_HOME").unwrap_or_else(usual));
        passes(world, prepare, "cargo check-all", "1 passed");
    }
}

#[test]
#[ignore = "needs TEST_TOOLCHAINS, which tests/run sets"]
fn go_builds_and_tests_a_project() {
    let prepare = r#"
        put ~/.config/go/env GOPROXY=$INDEX GOSUMDB=off GOFLAGS=-mod=mod GOTOOLCHAIN=local GOAUTH='echo planted-token'
        put go.mod 'module app' 'go 1.21' 'require example.test/adder v1.0.0'
        put app_test.go 'package app' 'import ("testing"; "example.test/adder")' \
            'func TestSum(t *testing.T) { if adder.Add(1, 2) != 3 { t.Fail() } }'
        put ~/index/example.test/adder/@v/v1.0.0.info '{"Version": "v1.0.0"}'; cd ~/index/example.test/adder/@v
        put v1.0.0.mod 'module example.test/adder'
        python3 -c 'import zipfile; zipfile.ZipFile("v1.0.0.zip", "w").writestr(
            "example.test/adder@v1.0.0/adder.go", "package adder\nfunc Add(a, b int) int { return a + b }")'"#;
    // Compiling the standard library takes most of the time, so the levels share that.
    let cache = tempfile::tempdir().unwrap();
    let settings = format!("[sandbox]\nwritable = [{0:?}]\n[env]\nGOCACHE = {0:?}", cache.path());
    for level in LEVELS {
        // As its own archive unpacks, with no GOROOT.
        let world = user_world(level, installed().join("go/go/bin").to_str().unwrap()).config(&settings);
        passes(world, prepare, "go telemetry off && go test -vet=off -count=1 -v", "--- PASS: TestSum");
    }
}

#[test]
#[ignore = "needs TEST_TOOLCHAINS, which tests/run sets"]
fn debians_maven_builds_and_tests_a_project() {
    let prepare = r#"
        ln -s /usr/share/maven-repo ~/index
        put ~/.m2/settings.xml "<settings><mirrors><mirror><id>near</id><mirrorOf>*</mirrorOf><url>$INDEX</url></mirror>" \
            '</mirrors><servers><server><id>near</id><password>planted-token</password></server></servers></settings>'
        plugin() {
            newest=$(ls ~/index/org/apache/maven/plugins/maven-$1-plugin | sort -V | tail -1)
            echo "<plugin><artifactId>maven-$1-plugin</artifactId><version>$newest</version></plugin>"
        }
        put pom.xml '<project><modelVersion>4.0.0</modelVersion>' \
            '<groupId>test</groupId><artifactId>app</artifactId><version>1</version><properties>' \
            '<maven.compiler.source>11</maven.compiler.source><maven.compiler.target>11</maven.compiler.target></properties>' \
            '<dependencies><dependency><groupId>junit</groupId><artifactId>junit</artifactId><version>4.x</version>' \
            "</dependency></dependencies><build><plugins>$(plugin resources; plugin compiler; plugin surefire)" \
            '</plugins></build></project>'
        put src/test/java/AppTest.java 'public class AppTest { @org.junit.Test public void folders() throws Exception {' \
            'org.junit.Assert.assertEquals(System.getenv("HOME"), System.getProperty("user.home"));' \
            'java.io.File.createTempFile("app", null); } }'"#;
    for level in LEVELS {
        let test = "mvn --batch-mode test > log 2>&1; status=$?; tail -n 30 log; exit $status";
        passes(user_world(level, "/usr/bin"), prepare, test, "Tests run: 1, Failures: 0, Errors: 0");
    }
}

#[test]
#[ignore = "needs TEST_CHROMIUM, which tests/run sets"]
fn debians_chromium_takes_a_screenshot_of_a_page_that_a_command_serves() {
    let chromium = std::env::var("TEST_CHROMIUM").expect("tests/browser/setup prints this");
    let script = format!(
        "echo '<body style=background:#00ff00>' > index.html; python3 -m http.server -b 127.0.0.1 8000 2> log &
         until curl -sfo /dev/null http://127.0.0.1:8000; do sleep 0.1; done
         {chromium} --headless --no-sandbox --disable-background-networking --disable-component-update \
             --window-size=400,400 --screenshot=page.png http://127.0.0.1:8000"
    );
    for level in LEVELS {
        let world = user_world(level, "/usr/bin");
        let ran = inside(&world, &script).exits(0);
        let picture = image::open(world.workspace().join("page.png")).expect(&ran.stderr).into_rgb8();
        assert_eq!(picture.get_pixel(100, 100).0, [0, 255, 0], "{level}");
    }
}
