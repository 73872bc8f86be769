use std::process::ExitCode;

fn main() -> ExitCode {
    opgate_bus::main("opgate-publisher-mongo", opgate_publisher_mongo::serve)
}
