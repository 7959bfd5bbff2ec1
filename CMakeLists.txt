cmake_minimum_required(VERSION 3.24)
project(quant_conformance LANGUAGES CXX)

install(FILES suites.yaml DESTINATION conformance/data)
install(DIRECTORY suites DESTINATION conformance/data)
install(DIRECTORY known_failures DESTINATION conformance/data OPTIONAL)
