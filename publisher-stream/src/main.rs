fn main() -> std::process::ExitCode {
    opgate_bus::main("opgate-publisher-stream", opgate_publisher_stream::serve)
}
